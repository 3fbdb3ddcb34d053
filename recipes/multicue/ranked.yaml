# RankED with MatchED on Multicue's boundaries. Papers report the mean over three random splits,
# which data.draw=1, 2 and 3 select. RankED's authors give no complete settings for Multicue, so
# this uses their BSDS500 settings with Multicue's tolerance.
extends: bsds500/ranked
loss: {radius: 11}
data: {name: multicue, root: data/multicue, kind: boundaries, train_on_val: true, repeat: 96}
matched: {alpha: 55, max_distance: 11}  # as for BIPED, whose images have the same size
