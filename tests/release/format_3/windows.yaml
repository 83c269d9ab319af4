stages:
  - list_files: { root: "${oc.env:STORED}/clips" }
  - windows: { field: path, frames: [2, 4], fps: 8, hop: 3 }
  - derive: { to: id, field: length, fn: "builtins:int" }
  - map: tests.release.runs:add_draws
  - select: [id, drawn, start, __key__]
  - batch: { size: 2, by: length }
noise_by: key
