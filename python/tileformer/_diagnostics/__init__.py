"""Looking at what tileformer does with a model."""
