# Each rank sends the largest elements of each gradient, and keeps the rest for later. Lossy.
name: topk
