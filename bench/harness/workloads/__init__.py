"""What the harness trains, as plain single-device code that knows nothing of ranks or backends.

A `Workload` joins a model, its data and its loss. A `Plan` says which samples and seeds each step has.
Both depend on the config alone, so any process can repeat any step.

    workload      the `Workload`, and the loader that feeds a rank its micro-batches
    plan          the `Plan` of steps and micro-batches, with a fixed or an adaptive batch
    samplers      plans that draw their samples through real `DataLoader`s
    models        the built-in models, torchvision's and the user's, each as an `Architecture`; their blocks
    objective     how a batch reaches the model, and how the output becomes a loss
    paced         a stand-in model that waits in place of computing
    layers        a model's timeline from its FLOPs, for `predict`
    rows          counts the rows that batches touch in sparse gradients, for a timeline
    data          the kinds of data, and their batches
    datasets      the data sets by name, for which `formats` and `folder` read the files
"""
