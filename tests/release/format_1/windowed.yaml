stages:
  - safetensors_rows: { root: "${oc.env:DATA}/shards" }
  - load_safetensors: shard
  - map: tests.release.test_format_1:draw
batch_size: 4
shuffle_window: 2
