"""The statistical tests behind a verdict. Each is a pure function of the differences between the two sides' scores.

| the question                                          | the test                           | module       |
|-------------------------------------------------------|------------------------------------|--------------|
| Is it better, or no worse, on scores with bounds?     | Gaffke's interval                  | `bounded`    |
| Is it better, on scores with no known bounds?         | a paired permutation test          | `paired`     |
| Is it better, looked at repeatedly as items come in?  | a sequential test, by betting      | `sequential` |
| Is it no worse, with no bounds or with several looks? | a non-inferiority test, by betting | `tolerance`  |
| Would the answer hold for another training seed?      | a prediction interval              | `seeds`      |
| Is it worse on some slice of the data?                | Holm's correction                  | `slices`     |

Start with `paired`, which defines what the others return.
"""
