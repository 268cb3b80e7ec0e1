"""MLflow: runs, models and the champion."""
