"""The whole job in a few minutes: prepare, train and test on the photographs that come with scikit-image."""
