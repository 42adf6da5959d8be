"""`make real-model`: pmd and pi on llama.cpp's server, with a small real model."""
