"""Size limits above which input is refused. Each exceeds any realistic use."""

MAX_COLUMNS = 20_000
MAX_CLASSES = 1_000
MAX_TARGETS = 1_000
MAX_QUANTILES = 100
MAX_FOLDS = 1_000
MAX_SEGMENTS = 10_000
# Exceeding this is not an error: LightGBM and built-in models treat rarer categories as missing.
MAX_CATEGORIES = 100_000
# LightGBM indexes rows with 32-bit integers.
MAX_LIGHTGBM_ROWS = 2**31 - 1
# A scikit-learn splitter needs all labels in the memory of one worker.
MAX_SPLITTER_ROWS = 50_000_000
