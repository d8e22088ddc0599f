"""The paper's analyses, for `analyze`. docs/studies.md maps its tables and figures to them."""
