"""Package facts, under the names that `continual` has."""

__version__ = "1.2.4"  # of the interface that this package implements
__author__ = "The tickwise authors"
__author_email__ = ""
__license__ = ""
__copyright__ = ""
__homepage__ = ""
__docs__ = "The interface of continual-inference, on tickwise's streaming engine."
