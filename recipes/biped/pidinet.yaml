# PiDiNet with MatchED on BIPED, with MatchED's published matching settings. PiDiNet's authors give
# no settings for BIPED, so the rest follows their settings for Multicue, which has the same image
# size.
extends: multicue/pidinet
data: {name: biped, root: data/BIPED, train_on_val: true, repeat: 96}
matched: {alpha: 55, max_distance: 11}
