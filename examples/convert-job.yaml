# One conversion in eight shares, four at a time. A share that fails runs again alone. Not tested on a real cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: restitch-convert
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 4
  backoffLimitPerIndex: 3
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: convert
          image: your-image-with-restitch
          command: [restitch, convert, s3://bucket/runs/llama, s3://bucket/exports/llama]
          args: [--to, hf, --config, s3://bucket/models/llama, --distributed, --world-size, "8"]
          envFrom:
            - secretRef:
                name: aws-credentials
