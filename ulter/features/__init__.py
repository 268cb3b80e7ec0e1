"""What a model may read: no feature that leaks or is lost, and the rank that the first stage really gave."""

# A model's two forms.
FEATURES_ONLY, CONTEXT = "features-only", "context"
