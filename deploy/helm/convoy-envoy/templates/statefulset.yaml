apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "convoy.labels" . | nindent 4 }}
spec:
  replicas: 1  # the Director refuses a second Envoy with the same name
  serviceName: {{ .Release.Name }}-monitoring
  podManagementPolicy: Parallel  # or a pod that is not ready would hold up the upgrade that mends it
  selector:
    matchLabels:
      {{- include "convoy.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "convoy.labels" . | nindent 8 }}
      annotations:
        # Settings are read at the start, so a change must replace the pod.
        checksum/config: {{ list .Values.config .Values.files | toJson | sha256sum | quote }}
        {{- range $key, $value := .Values.podAnnotations }}
        {{ $key | quote }}: {{ $value | quote }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named convoy-director would set CONVOY_DIRECTOR_PORT, which is one of our settings.
      enableServiceLinks: false
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      initContainers:
        # DIR is a folder within the volume, since only its owner can make it private.
        - name: join
          {{- include "convoy.container" . | nindent 10 }}
          command: [convoy, join, /run/invitation/invitation, /var/lib/convoy/envoy, --if-new, -c, /etc/convoy/envoy.yaml]
          # The Envoy's settings, variables and volumes may name a proxy and hold its password.
          env: {{ toJson .Values.env }}
          # The invitation is mounted here alone, where no flow runs.
          volumeMounts:
            - {name: state, mountPath: /var/lib/convoy}
            - {name: invitation, mountPath: /run/invitation, readOnly: true}
            - {name: config, mountPath: /etc/convoy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      containers:
        - name: envoy
          {{- include "convoy.container" . | nindent 10 }}
          command: [convoy, envoy, start, /var/lib/convoy/envoy, -c, /etc/convoy/envoy.yaml]
          workingDir: /etc/convoy  # where the modules in `files` are looked for
          env:
            - name: HOME  # libraries keep their caches there
              value: /var/lib/convoy
            - name: CONVOY_LOG_FORMAT
              value: {{ .Values.logFormat | quote }}
            - name: CONVOY_MONITORING_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: CONVOY_MONITORING_PORT
              value: {{ .Values.monitoringPort | quote }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - name: monitoring
              containerPort: {{ .Values.monitoringPort }}
          startupProbe:
            httpGet: {path: /healthz, port: monitoring}
            periodSeconds: 2
            timeoutSeconds: 6
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: monitoring}
            periodSeconds: 20
            timeoutSeconds: 6
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: monitoring}
            periodSeconds: 5
            timeoutSeconds: 6
          volumeMounts:
            - {name: state, mountPath: /var/lib/convoy}
            - {name: config, mountPath: /etc/convoy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ .Release.Name | quote }}
        - name: invitation
          secret:
            secretName: {{ required "Set invitationSecret to the Secret that holds the invitation." .Values.invitationSecret | quote }}
            optional: true  # it may be deleted once the site has joined
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: {{ .Values.sharedMemory | quote }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size | quote }}
