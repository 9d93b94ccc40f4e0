"""Settings, the memory plan, and the object that owns a loaded model."""
