# The run began on 16 ranks, and so chose per_rank, which a new run on two would not.
stages:
  - list_files: { root: "${oc.env:DATA}/files" }
  - probe: { field: path, key: x, to: [tokens, width] }
  - load_safetensors: { field: path, keys: id }
  - map: tests.release.runs:add_draws
  - select: [id, drawn]
  - batch: { by: tokens, budget: 6, cost: tokens }
rank: 1
world_size: 2
