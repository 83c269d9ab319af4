stages:
  - list_files: { root: "${oc.env:DATA}/files" }
  - probe: { field: path, key: x, to: [tokens, width] }
  - load_safetensors: { field: path, keys: id }
  - map: tests.release.test_format_3:unit_moments
  - sample_latent: { to: z }
  - map: tests.release.runs:add_draws
  - select: [id, z, drawn]
  - batch: { size: 2, by: tokens }
seed: 3
