"""The op table. Importing this package fills it."""

from tickwise.ops import composites, primitives
from tickwise.registry import import_all

import_all(primitives)
import_all(composites)
