"""The routes of llama.cpp's server that editors and other clients use."""
