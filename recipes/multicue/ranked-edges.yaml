# `multicue/ranked` on Multicue's low-level edges, a separate benchmark from its boundaries.
extends: multicue/ranked
data: {kind: edges}
