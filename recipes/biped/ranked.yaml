# RankED with MatchED on BIPED, with MatchED's published matching settings. RankED's authors give no
# settings for BIPED, so the rest follows their settings for NYUDv2, which also has one annotator.
extends: nyudv2/ranked
data: {name: biped, root: data/BIPED, train_on_val: true, repeat: 96}
matched: {alpha: 55, max_distance: 11}
