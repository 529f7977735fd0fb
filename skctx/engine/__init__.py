"""Running an encoder: batching, pooling and the extraction loop. No module here imports scikit-learn."""
