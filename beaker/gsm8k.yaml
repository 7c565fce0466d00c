# Fill in the three names in capitals, then: beaker experiment create beaker/gsm8k.yaml
version: v2
budget: BUDGET
tasks:
  - name: gsm8k
    image: {beaker: USER/open-rl}
    command: [open-rl, train, configs/gsm8k.yaml, run_dir=/results/gsm8k]
    result: {path: /results}
    resources: {gpuCount: 1, sharedMemory: 16GiB}
    constraints: {cluster: [CLUSTER]}
