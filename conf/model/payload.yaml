# model.mb megabytes of gradient, and no compute.
name: payload
mb: 16
