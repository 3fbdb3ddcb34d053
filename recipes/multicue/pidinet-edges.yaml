# `multicue/pidinet` on Multicue's low-level edges, a separate benchmark from its boundaries.
extends: multicue/pidinet
data: {kind: edges}
