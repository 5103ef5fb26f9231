"""The op table. Importing this package fills it."""

from tickwise.ops import composites
from tickwise.registry import import_all

import_all(composites)
