import numpy as np
from numpy.typing import NDArray

class Tensor:
    def __init__(self, array: NDArray[np.generic]) -> None: ...
