# A small GearNet that segments the bright shape of each generated image. Saliency has no head.
extends: quickstart/gearnet-edge
task: saliency
detector: {widths: [16]}
matched: null
