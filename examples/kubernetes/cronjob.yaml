# A daily check. See docs/integrations.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stillsane-history
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: stillsane
spec:
  schedule: "17 6 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # Drift exits 1. A second try would pay for the same verdict again.
      backoffLimit: 0
      activeDeadlineSeconds: 3600
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            fsGroup: 65532
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: check
              # Built from the Dockerfile beside this file.
              image: registry.example.com/my-canary:1
              args: [check, --target, prod, --label, prod]
              envFrom:
                - secretRef:
                    name: stillsane
              env:
                - name: HISTORY_DIR
                  value: /history
                # Keeps the baselines' embedding vectors from run to run.
                - name: XDG_CACHE_HOME
                  value: /history/cache
              securityContext:
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
              resources:
                requests:
                  cpu: 250m
                  memory: 512Mi
                limits:
                  memory: 1Gi
              volumeMounts:
                - name: history
                  mountPath: /history
                - name: tmp
                  mountPath: /tmp
          volumes:
            - name: history
              persistentVolumeClaim:
                claimName: stillsane-history
            - name: tmp
              emptyDir: {}
