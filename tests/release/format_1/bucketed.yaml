stages:
  - list_files: { root: "${oc.env:DATA}/files" }
  - probe: { field: path, key: x }
  - batch: { size: 2, by: shape, sizes: { 3x2: 1 } }
  - load_safetensors: path
  - map: tests.release.test_format_1:draw
rank: 1
world_size: 2
