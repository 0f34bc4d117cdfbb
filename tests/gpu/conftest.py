"""These tests are collected with torch and pytest alone, from a checkout that need not be installed."""

import sys

from tests.gpu.commands import ROOT

sys.path += [str(ROOT / "src"), str(ROOT / "adapters")]
