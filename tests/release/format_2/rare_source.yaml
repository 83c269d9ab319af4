stages:
  - mix:
      choose: [3, 93]
      sources:
        - stages:
            - list_files: { root: "${oc.env:DATA}/files" }
            - probe: { field: path, key: x, to: [tokens, width] }
            - load_safetensors: path
        - stages:
            - safetensors_rows: { root: "${oc.env:DATA}/shards" }
            - load_safetensors: shard
  - map: tests.release.test_format_1:draw
batch_size: 4
rank: 1
world_size: 2
