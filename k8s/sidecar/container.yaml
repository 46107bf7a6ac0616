apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 630
      containers:
        - name: headway
          image: headway:0.1.0
          command: [headway, serve, --config, /etc/headway/headway.yaml, --state-dir, /var/lib/headway]
          args: [--listen, "0.0.0.0:11435", --admin-listen, "0.0.0.0:11436"]
          env:
            - name: HEADWAY_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: headway-keys, key: admin-token, optional: true}}
          startupProbe: {httpGet: {path: /healthz, port: 11436}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: 11436}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: 11436}, timeoutSeconds: 3, periodSeconds: 3}
          resources: {requests: {cpu: "1", memory: 512Mi}, limits: {memory: 2Gi}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: headway-config, mountPath: /etc/headway, readOnly: true}
            - {name: headway-state, mountPath: /var/lib/headway}
            - {name: headway-tmp, mountPath: /tmp}
      volumes:
        - {name: headway-config, configMap: {name: headway}}
        - {name: headway-state, emptyDir: {}}
        - {name: headway-tmp, emptyDir: {}}
