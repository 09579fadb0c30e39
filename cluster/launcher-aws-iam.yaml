# The instance profiles of launcher-aws.yaml. Deploy them once:
#
#   aws cloudformation deploy --template-file cluster/launcher-aws-iam.yaml --stack-name ticrl \
#       --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=YOUR_BUCKET
AWSTemplateFormatVersion: "2010-09-09"
Description: All TiCRL nodes can use one bucket, and the head can manage the cluster's instances.

Parameters:
  Bucket:
    Type: String
    Description: The bucket of DATA, --out and TICRL_CACHE.
    AllowedPattern: "[a-z0-9.-]+"
  ClusterName:
    Type: String
    Description: The cluster_name in launcher-aws.yaml.
    Default: ticrl

Resources:
  BucketPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetBucketLocation"]
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}"}
          - Effect: Allow
            Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns: [{Ref: BucketPolicy}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns: [{Ref: BucketPolicy}]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              # EC2 has no resource-level permissions for these read-only actions.
              - Effect: Allow
                Action: ["ec2:DescribeInstances", "ec2:DescribeInstanceTypes"]
                Resource: "*"
              # Ray tags each instance with its cluster's name at launch.
              - Effect: Allow
                Action: ["ec2:RunInstances"]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ec2:*:${AWS::AccountId}:instance/*"}
                Condition:
                  StringEquals: {"aws:RequestTag/ray-cluster-name": {Ref: ClusterName}}
              # The image, subnet, security group, volume and key pair of such an instance.
              - Effect: Allow
                Action: ["ec2:RunInstances"]
                NotResource: {"Fn::Sub": "arn:${AWS::Partition}:ec2:*:*:instance/*"}
              - Effect: Allow
                Action: ["ec2:CreateTags"]
                Resource: "*"
                Condition:
                  StringEquals: {"ec2:CreateAction": RunInstances}
              - Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: "*"
                Condition:
                  StringEquals: {"aws:ResourceTag/ray-cluster-name": {Ref: ClusterName}}
              - Effect: Allow
                Action: ["iam:PassRole"]
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: ticrl-head
      Roles: [{Ref: HeadRole}]

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: ticrl-worker
      Roles: [{Ref: WorkerRole}]
