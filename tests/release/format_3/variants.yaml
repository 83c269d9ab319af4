stages:
  - from_table:
      rows: { id: [0, 1, 2, 3, 4], captions: [[a, b], [c], [d, e, f], [g, h], [i]], crop: [[1, 2], [3], [4], [5, 6], [7]] }
  - explode: crop
  - derive: { to: tags, template: "p, q, r, {crop}" }
  - variants: { options: { flip: [false, true] } }
  - variants: { options: captions, to: caption }
  - variants: 2
  - tags: { fields: tags, shuffle: true, dropout: 0.3 }
  - map: tests.release.runs:add_draws
  - dropout: { fields: caption, p: 0.3 }
  - select: [id, crop, flip, caption, tags, drawn, __key__]
batch_size: 3
