stages:
  - mix:
      proportion: [2, 1]
      epoch_size: 90
      names: [files, shards]
      sources:
        - stages:
            - list_files: { root: "${oc.env:DATA}/files" }
            - probe: { field: path, key: x, to: [tokens, width] }
            - load_safetensors: { field: path, keys: id }
        - stages:
            - safetensors_rows: { root: "${oc.env:DATA}/shards" }
            - load_safetensors: shard
  - map: tests.release.runs:add_draws
  - select: [id, drawn]
  - batch: { size: 4, by: stream }
ledger: ${oc.env:DATA}/ledger
on_change: continue
