"""Reads the code blocks of the manual's pages."""

import re

from tests.support.paths import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
