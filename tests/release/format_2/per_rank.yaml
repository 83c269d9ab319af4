stages:
  - list_files: { root: "${oc.env:DATA}/files" }
  - probe: { field: path, key: x, to: [tokens, width] }
  - weight: tokens
  - load_safetensors: path
  - map: tests.release.test_format_1:draw
  - batch: { size: 2, by: tokens, per_rank: true }
rank: 2
world_size: 3
