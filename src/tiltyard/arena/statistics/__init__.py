"""The statistical tests behind a verdict. Each is a pure function of the differences between the two sides' scores.

| the question                                          | the test                           | module       |
|-------------------------------------------------------|------------------------------------|--------------|
| Is the challenger better?                             | a paired permutation test          | `paired`     |
| The same, looked at repeatedly as items come in       | a sequential test, by betting      | `sequential` |
| Is it no worse by more than a tolerance?              | a non-inferiority test, by betting | `tolerance`  |
| Would the answer hold for another training seed?      | a prediction interval              | `seeds`      |
| Is it worse on some slice of the data?                | Holm's correction                  | `slices`     |

Start with `paired`, which is the default and defines what the others return.
"""
