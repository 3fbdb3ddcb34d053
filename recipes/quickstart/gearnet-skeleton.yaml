# A small GearNet that predicts the skeleton of the bright shape of each generated image.
extends: quickstart/gearnet-edge
task: skeleton
detector: {widths: [16]}
