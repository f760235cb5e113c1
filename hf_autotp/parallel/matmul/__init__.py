"""The one place that multiplies by a layer's weight, and that runs collectives beside those products.

| Module        | Job                                                                              |
|---------------|----------------------------------------------------------------------------------|
| `products.py` | A layer's three products: its output, and its input's and its weight's gradients |
| `fp8.py`      | The same in FP8                                                                  |
| `pack.py`     | Layers that share a matmul, with their LoRA adapters                             |
| `pieces.py`   | Decides how to hide a collective, from its size                                  |
| `overlap.py`  | Runs a collective beside the matmul that needs it, or that it needs              |
| `backlog.py`  | Keeps the weights' gradients for when backward waits for a collective            |
| `ends.py`     | The columns and the row of a block under sequence parallelism, in both passes    |
| `sequence.py` | The autograd functions that run those                                            |
| `long_rows.py`| The same for a long row, a piece of the tokens at a time                         |
| `local.py`    | The autograd functions that work on a rank's own tokens                          |
| `grouped.py`  | The autograd function that runs a rank's experts                                 |
"""
