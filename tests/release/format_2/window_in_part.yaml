stages:
  - mix:
      choose: [40]
      sources:
        - stages:
            - safetensors_rows: { root: "${oc.env:DATA}/shards" }
            - load_safetensors: shard
  - map: tests.release.test_format_1:draw
batch_size: 8
shuffle_window: 2
