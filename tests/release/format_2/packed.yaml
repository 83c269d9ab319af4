stages:
  - list_files: { root: "${oc.env:DATA}/files" }
  - probe: { field: path, key: x, to: [tokens, width] }
  - load_safetensors: path
  - map: tests.release.test_format_1:draw
  - pack: { max_tokens: 7 }
noise_by: key
rank: 0
world_size: 2
