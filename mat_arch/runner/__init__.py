"""What `train` and `test` add around BasicSR's pipelines: launching, resuming, signals and progress."""
