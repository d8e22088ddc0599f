"""The paper's ablations and analyses. docs/studies.md maps its tables and figures to them."""
