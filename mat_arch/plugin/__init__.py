"""Every mend of BasicSR that is not the model's or the dataset's. `pipelines` shows where each one goes in."""
