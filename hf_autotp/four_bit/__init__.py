"""4-bit weights. bitsandbytes quantizes each whole matrix, and a rank keeps its part of the result.

| Module        | Job                                                                   |
|---------------|-----------------------------------------------------------------------|
| `slots.py`    | Finds the weights that are held in 4 bits                             |
| `stand_in.py` | A weight of bitsandbytes' that is not read or quantized until needed  |
| `packing.py`  | Cuts a quantized weight, and makes the shard a compressed tensor      |
| `placing.py`  | Takes the weights out of a model, and gives each rank its shards      |
| `record.py`   | The file that tells a merge which base an adapter was trained on      |

`stand_in.py` imports bitsandbytes, so it is itself imported only where a 4-bit model is being loaded.
"""
