# The batches of recipe.yaml, from a chain of stages.
stages:
  - list_files: {root: "${oc.env:DATA}/videos", pattern: "*.latent.pt", to: latent}
  - pair: {field: latent, root: "${oc.env:DATA}/captions", suffix: .embed.pt, to: caption}
  - load_torch: {field: latent, keys: [mean, logvar]}
  - load_torch: {field: caption, keys: {y_feat: y_feat.0, y_mask: y_mask.0}}
  - sample_latent: {to: z_0}
  - dropout: {fields: [y_feat, y_mask], p: 0.1}
  - select: [z_0, y_feat, y_mask]
  - collate: {mode: cat}
dtype: bfloat16
batch_size: 4
seed: 0
