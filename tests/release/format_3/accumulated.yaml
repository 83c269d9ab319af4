stages:
  - list_files: { root: "${oc.env:DATA}/files" }
  - probe: { field: path, key: x, to: [tokens, width] }
  - load_safetensors: { field: path, keys: id }
  - stratified: t
  - map: tests.release.runs:add_draws
  - select: [id, t, drawn, __step__, __slot__, __step_size__, __padding__]
  - batch: { size: 2, by: tokens, per_rank: false }
accumulate: 2
rank: 1
world_size: 2
