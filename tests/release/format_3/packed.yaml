# Only their folders tell these sources apart, so the state has their origins.
stages:
  - mix:
      proportion: { 0: [1, 3], 1: [3, 1] }
      unit: tokens
      epoch_size: 60
      sources:
        - stages:
            - list_files: { root: "${oc.env:DATA}/files" }
            - probe: { field: path, key: x, to: [tokens, width] }
            - load_safetensors: path
        - stages:
            - list_files: { root: "${oc.env:DATA}/copy" }
            - probe: { field: path, key: x, to: [tokens, width] }
            - load_safetensors: path
  - map: tests.release.runs:add_draws
  - select: [id, x, drawn, __source__]
  - pack: { max_tokens: 7, fields: { x: null } }
