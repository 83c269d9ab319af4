# A recipe by name, with its params and the common options.
recipe: mochi_latents
data_dir: ${oc.env:DATA}/videos
caption_dropout: 0.1
batch_size: 4
seed: 0
