stages:
  - mix:
      proportion: [0.7, 0.3]
      epoch_size: 50
      sources:
        - stages:
            - list_files: { root: "${oc.env:DATA}/files" }
            - load_safetensors: path
        - stages:
            - safetensors_rows: { root: "${oc.env:DATA}/shards" }
            - load_safetensors: shard
  - map: tests.release.test_format_1:draw
batch_size: 4
