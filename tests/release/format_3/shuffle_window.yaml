stages:
  - safetensors_rows: { root: "${oc.env:DATA}/shards" }
  - load_safetensors: shard
  - map: tests.release.runs:add_draws
  - select: [id, drawn]
shuffle_window: 2
batch_size: 4
rank: 49
world_size: 50
