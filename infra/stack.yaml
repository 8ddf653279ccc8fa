AWSTemplateFormatVersion: "2010-09-09"
Description: What cluster/aws.yaml needs in an AWS account. It finds these by name, so deploy one stack an account.

Parameters:
  SshCidr:
    Type: String
    Description: The addresses that may reach SSH, such as your own followed by /32.
    AllowedPattern: '^(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])$'
    ConstraintDescription: must be an IPv4 range no wider than /16, such as 203.0.113.7/32
  DataBucket:
    Type: String
    Description: The name of another bucket that the cluster may read, if any. With a KMS key or another owner, grant both roles access there too.
    Default: ""
    AllowedPattern: '^([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])?$'
    ConstraintDescription: must be a bucket's name alone, without s3:// or a folder
  Zone:
    Type: Number
    Description: Which of the region's availability zones holds all machines. Try another if it lacks GPUs.
    Default: 0
    AllowedValues: [0, 1, 2]
  MachineImage:
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Description: The SSM parameter that names an Ubuntu AMI with Docker, the AWS CLI and NVIDIA's driver.
    Default: /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id

Conditions:
  HasDataBucket: !Not [!Equals [!Ref DataBucket, ""]]

Resources:
  # Storage. CloudFormation refuses to delete a bucket that is not empty.
  Bucket:
    Type: AWS::S3::Bucket
    Properties:
      BucketName: !Sub raycap-${AWS::AccountId}-${AWS::Region}
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      OwnershipControls:
        Rules: [{ObjectOwnership: BucketOwnerEnforced}]
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          # A lost worker leaves parts that no listing shows, and they are billed.
          - Status: Enabled
            AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}
  OnlyTls:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition:
              Bool: {aws:SecureTransport: "false"}
  Repository:
    Type: AWS::ECR::Repository
    Properties:
      RepositoryName: raycap
      EmptyOnDelete: true
      LifecyclePolicy:
        LifecyclePolicyText: >-
          {"rules": [{"rulePriority": 1, "action": {"type": "expire"}, "selection":
          {"tagStatus": "untagged", "countType": "sinceImagePushed", "countUnit": "days", "countNumber": 7}}]}

  # Network. A public subnet costs nothing while idle, as a NAT gateway would. There is only one,
  # because traffic between zones is slower and is billed.
  Network:
    Type: AWS::EC2::VPC
    Properties:
      CidrBlock: 10.61.0.0/16
      EnableDnsHostnames: true
      Tags: [{Key: Name, Value: raycap}]
  Gateway:
    Type: AWS::EC2::InternetGateway
  GatewayAttachment:
    Type: AWS::EC2::VPCGatewayAttachment
    Properties: {VpcId: !Ref Network, InternetGatewayId: !Ref Gateway}
  Routes:
    Type: AWS::EC2::RouteTable
    Properties: {VpcId: !Ref Network}
  RouteOut:
    Type: AWS::EC2::Route
    DependsOn: GatewayAttachment
    Properties: {RouteTableId: !Ref Routes, DestinationCidrBlock: 0.0.0.0/0, GatewayId: !Ref Gateway}
  Subnet:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: !Ref Network
      # A range for each zone, since an update makes the new subnet before it deletes the old one.
      CidrBlock: !Sub 10.61.1${Zone}.0/24
      AvailabilityZone: !Select [!Ref Zone, !GetAZs ""]
      MapPublicIpOnLaunch: true
  SubnetRoutes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: !Ref Subnet, RouteTableId: !Ref Routes}
  Firewall:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupName: raycap
      GroupDescription: SSH from one range, and anything between the machines of the cluster
      VpcId: !Ref Network
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: !Ref SshCidr}
  BetweenMachines:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: !GetAtt Firewall.GroupId
      IpProtocol: "-1"
      SourceSecurityGroupId: !GetAtt Firewall.GroupId

  # Carries the ids that differ between accounts, so that cluster/aws.yaml needs none.
  Machine:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateName: raycap
      LaunchTemplateData:
        ImageId: !Ref MachineImage
        SecurityGroupIds: [!GetAtt Firewall.GroupId]

  # Roles.
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: raycap-head
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: raycap-head, Roles: [!Ref HeadRole]}
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: raycap-worker
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: raycap-worker, Roles: [!Ref WorkerRole]}

  UseBucket:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: raycap-use-bucket
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: !GetAtt Bucket.Arn
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: !Sub ${Bucket.Arn}/*
  ReadData:
    Type: AWS::IAM::ManagedPolicy
    Condition: HasDataBucket
    Properties:
      ManagedPolicyName: raycap-read-data
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: !Sub arn:${AWS::Partition}:s3:::${DataBucket}
          - Effect: Allow
            Action: s3:GetObject
            Resource: !Sub arn:${AWS::Partition}:s3:::${DataBucket}/*
  PullImage:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: raycap-pull-image
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ecr:GetAuthorizationToken
            Resource: "*"  # This action takes no other.
          - Effect: Allow
            Action:
              - ecr:BatchCheckLayerAvailability
              - ecr:BatchGetImage
              - ecr:DescribeRepositories
              - ecr:GetDownloadUrlForLayer
            Resource: !GetAtt Repository.Arn
  Autoscale:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: raycap-autoscale
      Roles: [!Ref HeadRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ListMachines
            Effect: Allow
            Action: ec2:DescribeInstances
            Resource: "*"  # This action takes no other.
          - Sid: LaunchInThisCluster
            Effect: Allow
            Action: ec2:RunInstances
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {aws:RequestTag/ray-cluster-name: raycap}
          - Sid: LaunchWith
            Effect: Allow
            Action: ec2:RunInstances
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:launch-template/${Machine}
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${Firewall.GroupId}
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:subnet/${Subnet}
              # From a second computer, `ray up` makes a second pair, named raycap_key-1.
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/raycap*
              # Any AMI, since a running cluster keeps its own when the stack is updated.
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}::image/*
              # These come into being with the machine.
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*
          - Sid: TagAtLaunch
            Effect: Allow
            Action: ec2:CreateTags
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {ec2:CreateAction: RunInstances}
          - Sid: TagAndEndThisClustersMachines
            Effect: Allow
            Action: [ec2:CreateTags, ec2:TerminateInstances]
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
            Condition:
              StringEquals: {aws:ResourceTag/ray-cluster-name: raycap}
          - Sid: GiveWorkersTheirRole
            Effect: Allow
            Action: iam:PassRole
            Resource: !GetAtt WorkerRole.Arn
            Condition:
              StringEquals: {iam:PassedToService: ec2.amazonaws.com}
          # EC2 makes this role at an account's first spot request. The stack cannot, as it would
          # fail in every account that has the role already.
          - Sid: FirstSpotRequest
            Effect: Allow
            Action: iam:CreateServiceLinkedRole
            Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*
            Condition:
              StringEquals: {iam:AWSServiceName: spot.amazonaws.com}

Outputs:
  Bucket:
    Description: For shards, caches and runs
    Value: !Ref Bucket
  Repository:
    Description: Where to push the image
    Value: !GetAtt Repository.RepositoryUri
  BucketPolicy:
    Description: The rights that raycap needs in the bucket, for a role of your own
    Value: !Ref UseBucket
